# A pod that cannot start from an intact image, then an emptied entrypoint, with the binary on the host.
# shellcheck shell=bash

main() {
    NODE_UMASK=027 on_node locked
    on_node mended
}

locked() {
    import_pod_image
    [[ $CONTAINERD_SNAPSHOTTER != native ]] || { start_pod helm && return; } # no umask reaches its roots
    await "the umask is found before any pod fails" reports 'map(.code) == ["rootfs-locked"]'
    start_pod helm
    await "the crash-looping pod is named, with CRI's error" reports \
        'map(.code) == ["rootfs-locked"] and (.[0].containers[0] | .pod == "helm" and (.error | test("not found in .PATH")))'
    check "the text report names it" exits 1 'pod default/helm' imgverify node
    ! grep -q do-not-print "$LAST" || fail "no report has a value of the environment"
}

mended() {
    await "with umask 022 the pod runs" running helm
    await "the node is clean" reports '. == []'

    kubectl delete pod helm
    truncate -s0 "$(in_layer usr/bin/entry)"
    start_pod again
    await "the emptied entrypoint is blamed for the pod" reports \
        'map([.code, .path, .containers[0].pod]) == [["file-modified", "/usr/bin/entry", "again"]]'
    await "the pod crash-loops" crash_loops again
    await "repair mends it" imgverify repair --apply
    await "the pod runs after the repair" running again
}
