from runtime.tools.cli import main

main()
