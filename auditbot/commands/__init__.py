"""One function for each command. A command is the only place where the parent and the filer meet."""
