"""The float64 reference, and the cases that `check` and the tests run against it."""
