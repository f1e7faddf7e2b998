"""The served model: the online models, a residual net and a calibration, and its gate."""
