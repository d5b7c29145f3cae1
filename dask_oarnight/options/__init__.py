"""The options: their declarations, Dask's configuration, and values as the user typed them."""
