import pytest

from symdims._cli.wrapping import wrapped


@pytest.mark.parametrize(
    ("text", "width", "lines"),
    [
        ("at (2, 5), (3, 19), (5, 3)", 23, ["at (2, 5), (3, 19),", "(5, 3)"]),
        ("Gelu x2, MultiHeadAttention x2", 28, ["Gelu x2,", "MultiHeadAttention x2"]),
        ("h % 32 == 0 or h % 32 >= 29", 22, ["h % 32 == 0", "or h % 32 >= 29"]),
        ("[batch, (h + 31)//32, (w + 31)//32]", 28, ["[batch, (h + 31)//32,", "(w + 31)//32]"]),
        ("  /a/very/long/path.onnx and more", 10, ["  /a/very/long/path.onnx", "  and more"]),
        ("29.8M * n + 6.91k * n^2", 18, ["29.8M * n", "+ 6.91k * n^2"]),
        ("32 B * n + 8 B * n^2", 13, ["32 B * n", "+ 8 B * n^2"]),
        ("a b", -5, ["a", "b"]),
        ("add --keep 'y[:, -1:]' --keep '*' to it", 9, ["add", "--keep 'y[:, -1:]' --keep '*'", "to it"]),
        ("add --assume 'a == b + 1'", 9, ["add", "--assume 'a == b + 1'"]),
    ],
)
def test_lines_break_between_items(text, width, lines):
    assert list(wrapped(text, width)) == lines
