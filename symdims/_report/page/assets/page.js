// Shows the model that the address names, and unpacks its data when it is first shown.

async function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function start(article) {
  const packed = article.dataset.view;
  if (!packed) return;
  delete article.dataset.view;
  const view = await unpack(packed);
  const flow = new Flow(article, view);
  const reveal = (index) => flow.reveal(view.before.nodes[index]);
  new SizePanel(article, view, (evaluation, failing) => flow.update(evaluation, failing), reveal).update();
}

function showChosenModel() {
  const articles = [...document.querySelectorAll("article")];
  const chosen = articles.find((article) => `#${article.id}` === location.hash) ?? articles[0];
  for (const article of articles) article.hidden = article !== chosen;
  for (const link of document.querySelectorAll("nav a")) {
    link.setAttribute("aria-current", link.hash === `#${chosen.id}`);
  }
  start(chosen);
}

addEventListener("hashchange", showChosenModel);
showChosenModel();
