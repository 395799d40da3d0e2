"""Turn what inference and the rewrites found into plain records for users. Internal but for the records."""
