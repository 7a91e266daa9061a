#!/usr/bin/env bash
# Writes seeds/NAME.iso for each named node of cluster.yaml that has none: a nocloud volume with its address and its
# join token. The cluster file must have been applied, and each machine must boot within a day.
set -euo pipefail
cd "$(dirname "$0")"
umask 077

settings=$(postern validate -f cluster.yaml -o json)
cluster=$(sed -n 's/^ *"cluster": "\(.*\)",$/\1/p' <<<"$settings")
while read -r node pool; do
    [[ -e seeds/$node.iso ]] && continue
    where=(--cluster "$cluster" --pool "$pool")
    token=$(postern tokens create "${where[@]}" --node "$node" --ttl 1d | awk '$1 == "token" { print $2 }')
    postern user-data "${where[@]}" --token "$token" --nocloud "seeds/$node" >/dev/null
    xorriso -as mkisofs -quiet -rock -joliet -volid cidata -output "seeds/$node.iso" "seeds/$node"
    rm -r "seeds/$node"
    echo "seeds/$node.iso"
done < <(sed -n 's/^ *"node \([a-z0-9-]*\): in pool \([a-z0-9-]*\).*/\1 \2/p' <<<"$settings")
