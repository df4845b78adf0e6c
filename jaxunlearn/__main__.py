from jaxunlearn.cli import main

raise SystemExit(main())
