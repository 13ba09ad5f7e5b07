from mfgeom.cli import main

main()
