from rankshift.cli import main

main()
