"""Jobs as processes on the controller's own machine."""
