"""``stage_in`` and ``stage_out``. It imports no Dask."""
