"""The figures of reports. Each function takes results and then one Axes a panel, as a `Figure` passes them."""
