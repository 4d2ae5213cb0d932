"""The lessons that ship. Each is written as a teacher would write one."""
