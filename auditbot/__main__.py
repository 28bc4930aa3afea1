from auditbot.cli import main

main(prog_name="auditbot")
