"""The process that owns the job. It imports no Dask."""
