"""`runtime run`: an unedited program, whose trainer gets the plan. Only here may seqplan patch a library's classes."""
