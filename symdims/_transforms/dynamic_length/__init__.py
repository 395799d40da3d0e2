"""Free lengths and image sizes, where the graph shows what other sizes mean."""
