"""Where jobs run: in this process, on local workers or on a Ray cluster."""
