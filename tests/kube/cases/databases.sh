# meta.db is lost while the node is down. Its pod comes back with no import and no registry.
# shellcheck shell=bash

main() {
    on_node before
    local root=$work/$case/containerd
    rm "$root/io.containerd.metadata.v1.bolt/meta.db"
    imgverify repair --apply --unattended --new --root "$root" --cache "$work/$case/cache"
    on_node after
}

before() {
    import_pod_image
    start_pod helm
    await "the pod runs" running helm
    check "a scan records the store" imgverify node --cache "$NODE_DIR/cache"
    container_of helm >"$NODE_DIR/first-container"
}

is_another_container() { [[ $(container_of helm) != "$(<"$NODE_DIR/first-container")" ]]; }

after() {
    await "the kubelet makes the pod's container again" is_another_container
    await "the pod runs" running helm
    ctr leases create --id collect >/dev/null
    check "containerd collects garbage" ctr leases rm --sync collect
    start_pod second
    await "a new pod runs" running second
    await "the node is clean" reports '. == []'
}
