"""The interactive widget behind `wb.explore`. Start reading at explorer.py."""
