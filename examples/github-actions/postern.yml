# Plans a change to cluster.yaml on a pull request, and applies it on merge. The repository stores no secret.
# Copy this to .github/workflows/, and set the repository's variables POSTERN_HUB and POSTERN_PIN.
name: postern

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read
  id-token: write

concurrency: postern-${{ github.ref }}

jobs:
  cluster:
    # It must reach the hub's operator port, and have postern and talosctl installed.
    runs-on: self-hosted
    env:
      HUB: ${{ vars.POSTERN_HUB }}
      PIN: ${{ vars.POSTERN_PIN }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Sign in
        shell: bash
        run: |
          export POSTERN_CONFIG="$RUNNER_TEMP/postern.yaml"
          echo "POSTERN_CONFIG=$POSTERN_CONFIG" >>"$GITHUB_ENV"
          curl --fail --silent --show-error --header "Authorization: Bearer $ACTIONS_ID_TOKEN_REQUEST_TOKEN" \
            "$ACTIONS_ID_TOKEN_REQUEST_URL&audience=$PIN" |
            jq --raw-output .value |
            postern login "$HUB" --pin "$PIN" --id-token-file -
      - name: Plan
        if: github.event_name == 'pull_request'
        run: postern apply -f cluster.yaml --dry-run
      - name: Apply
        if: github.event_name == 'push'
        run: postern apply -f cluster.yaml --yes --wait 50m
      - name: Sign out
        if: always()
        run: postern logout
