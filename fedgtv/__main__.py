from fedgtv.cli import main

main()
