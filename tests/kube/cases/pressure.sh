# A node under disk pressure, whose / is later no shared mount either.
# shellcheck shell=bash

main() { NODE_FREE_DISK=99.9% on_node all; }

all() {
    import_own_image
    import_pod_image
    # Under pressure the kubelet removes every other image that no container uses.
    ctr images ls -q | xargs -I{} ctr images label {} io.cri-containerd.pinned=pinned >/dev/null
    await "the node is under pressure" kubectl wait --for condition=DiskPressure --timeout 5s node/lab
    POD_CLASS=system-node-critical start_pod cart
    await "a critical pod runs" running cart
    disk_pressure
    private_root
    check "no pod is left" no_helper_is_left
}

try_chart() {
    helm upgrade --install imgverify "$DIST/deploy/chart" -n imgverify --create-namespace --set hostNetwork=true "$@" >/dev/null
}

mends() {
    truncate -s0 "$(in_layer opt/app/settings)"
    exits 0 'Carried out 1 step' kubectl imgverify cart --repair --force --yes
}

disk_pressure() {
    check "the plugin verifies a pod" exits 0 'Pod default/cart' kubectl imgverify cart
    check "and repairs it" mends
    try_chart --set priorityClassName=
    await "the kubelet refuses the chart's pod with no class" \
        exits 0 'Evicted .*DiskPressure' kubectl get events -n imgverify
    helm uninstall imgverify -n imgverify >/dev/null
    install_chart
    await "with its default, it scans" metric 'imgverify_run_success 1'
    helm uninstall imgverify -n imgverify >/dev/null
}

private_root() {
    mount --make-private /
    check "the plugin goes without propagation" exits 0 'Pod default/cart' kubectl imgverify cart
    try_chart
    await "the table says why the chart's pod does not start" exits 3 'not a shared or slave mount' kubectl imgverify -v
    install_chart --set mountPropagation=None
    await "without propagation it does, and the node is clean" exits 0 '1 node: 1 ok' kubectl imgverify
    check "the plugin repairs beside it" mends
}
