"""The released import path of `audit`. The code is in `moetune.tuner.results`."""
