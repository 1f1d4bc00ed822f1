"""What a fit and a monitoring leave behind: predictions, JSON, pictures and pages."""
