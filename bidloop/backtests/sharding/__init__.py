"""A backtest whose reading, joining and recording run on the workers of a Dask cluster."""
