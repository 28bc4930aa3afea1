"""`auditbot triage`: it joins the findings, the issues, the plan and GitHub."""
