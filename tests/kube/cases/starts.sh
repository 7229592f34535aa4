# Volumes, probes and hooks: kubelet judges the pods of tests/kube/starts.yaml, and imgverify must agree.
# shellcheck shell=bash

PODS=tests/kube/starts.yaml

main() { on_node judged; }

make_image() {
    local work=$NODE_DIR/starts root=$NODE_DIR/starts/root
    mkdir -p "$root"/{app,bin,etc,run,usr/bin,var}
    cp /bin/busybox "$root/bin"
    printf '#!/bin/sh\n' >"$root/bin/true"
    ln -s busybox "$root/bin/sh"
    ln -s busybox "$root/bin/sleep"
    ln -s /run "$root/var/run"
    touch "$root/etc/app.toml"
    printf '#!/bin/sh\nexec sleep 999\n' >"$root/app/run"
    chmod -R a+rX "$root"
    chmod a+x "$root/app/run" "$root/bin/true"
    tar -C "$root" -cf "$work/layer.tar" .
    jq -n --arg arch "$(dpkg --print-architecture)" --arg id "sha256:$(sha256sum <"$work/layer.tar" | cut -d' ' -f1)" \
        '{os: "linux", architecture: $arch, config: {Entrypoint: ["/app/run"]}, rootfs: {type: "layers", diff_ids: [$id]}}' >"$work/config.json"
    echo '[{"Config": "config.json", "RepoTags": ["example.test/starts:v1"], "Layers": ["layer.tar"]}]' >"$work/manifest.json"
    tar -C "$work" -cf "$1" manifest.json config.json layer.tar
}

# pods JQ-TEST: the names of the pods of which that holds.
pods() { kubectl get pods -o json | jq -c "[.items[] | select($1) | .metadata.name] | sort"; }

# failing COMMAND...: the names of the pods for which that scan has an error.
failing() { { "$@" --format json || true; } | jq -c '[.findings[] | select(.severity == "error") | .containers[]?.pod] | unique'; }

same() { echo "$1" && echo "$2" && [[ $1 == "$2" ]]; }

kubelet_agrees() {
    local ready='any(.status.conditions[]?; .type == "Ready" and .status == "True")'
    local tried='(.status.containerStatuses[0] | .restartCount > 0 or .state.running)'
    same "$(pods "($ready | not) and $tried")" "$1" && same "$(pods "$ready | not")" "$1"
}

# A node's records have no probes or hooks.
node_agrees() {
    same "$(failing imgverify node)" "$(jq -c '. - ["probe-absent", "hook-absent"]' <<<"$1")"
}

judged() {
    local predicted
    make_image "$NODE_DIR/starts.tar"
    ctr images import --local "$NODE_DIR/starts.tar" >/dev/null
    predicted=$(failing imgverify airgap "$NODE_DIR/starts.tar" --manifests "$PODS")
    check "the pods are accepted" kubectl apply -f "$PODS"
    check "errors are predicted for the pods that are labelled so" \
        same "$predicted" "$(pods '.metadata.labels.finding | test("^(none|warning)") | not')"
    WITHIN=400 await "exactly those pods fail to become Ready" kubelet_agrees "$predicted"
    await "the node scan finds the same" node_agrees "$predicted"
    check "it explains each, and blames the workload" reports 'all(.code != "start-failed" and .origin == "workload")'
    ! grep -q do-not-print "$LAST" || fail "no report has the Secret's value"
}
