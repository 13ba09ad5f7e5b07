"""Every p-value and interval of the project, each written once."""
