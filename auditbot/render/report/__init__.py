"""A run as `report.html`."""
