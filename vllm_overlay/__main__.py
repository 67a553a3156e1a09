from vllm_overlay.cli import main

raise SystemExit(main())
