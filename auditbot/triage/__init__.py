"""The filer's decisions: findings and existing issues in, a plan out. No I/O and no clock."""
