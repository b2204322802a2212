"""What is fitted after training: a temperature or thresholds, a classifier's `confidence`, and where it abstains."""
