from dask_oarnight.cli import main

main(prog_name="oarnight")
