"""What a step costs: a roofline for GPUs, or the measurements of a machine at hand."""
