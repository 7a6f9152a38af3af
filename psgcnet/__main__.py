from psgcnet.cli import main

main()
