"""The process of Dask's scheduler."""
