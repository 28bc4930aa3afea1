"""Run → findings → matches → plan. Pure: no torch, no network, no clock."""
