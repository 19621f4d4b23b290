"""SMC-SD, in which particles are reweighted and no draft token is rejected."""
