from layerbook.cli import main

main()
