"""The built-in calibration sets, made at run time so that the package ships no data."""
