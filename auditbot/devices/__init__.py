"""Where cases run. A backend is one subclass of `base.Device`, named under `devices` in the config."""
