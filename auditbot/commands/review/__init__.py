"""`auditbot review`: what the changes in a checkout break or fix on the device."""
