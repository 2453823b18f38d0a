"""Running a model: what calibration, training and evaluation share."""
