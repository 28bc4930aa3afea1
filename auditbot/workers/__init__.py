"""The parent's watch over the processes that run cases. No torch: `auditbot.child` is the other end."""
