from diffusion_rl.cli import main

raise SystemExit(main())
