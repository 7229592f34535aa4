# The plugin mends a node that has no blob, archive or registry from the store of another.
# shellcheck shell=bash

main() { on_node all; }

all() {
    start_cart
    local node digest
    for node in damaged sound; do add_node "$node"; done
    for digest in $(layers); do
        ctr content rm "$digest" >/dev/null
        rm "$NODE_DIR"/hosts/*/var/lib/containerd/*content/blobs/sha256/"${digest#*:}"
    done
    rm "$NODE_DIR/helm.tar"
    printf X | dd of="$(find "$NODE_DIR/hosts/damaged" -path '*/opt/app/serve')" conv=notrunc status=none
    truncate -s0 "$(in_layer opt/app/serve)"
    ctr tasks kill --signal KILL "$(container_of cart)"
    await "the pod crash-loops" crash_loops cart

    PATH=$NODE_DIR/bin:$PATH
    check "a damaged node is passed over" \
        exits 1 'damaged has no sound copy' kubectl imgverify cart --repair --no-fetch </dev/null
    said 'an export from the node sound'
    said 'Nothing was changed'
    check "the sound one mends it" exits 0 'Carried out 1 step' kubectl imgverify cart --repair --no-fetch --yes
    await "the pod runs again" running cart
    check "no pod is left" no_helper_is_left
}

layers() {
    ctr content get "$(ctr images ls "name==$POD_IMAGE" | grep -o 'sha256:[0-9a-f]*')" | jq -r '.layers[].digest'
}

# add_node NAME: a node with a copy of this store, and a cache of its own. There is one kubelet, so
# kubectl is wrapped: it runs that node's pods here, with a folder as their host.
add_node() {
    local host=$NODE_DIR/hosts/$1
    mkdir -p "$host"/{proc,var/lib} "$NODE_DIR/bin"
    cp -a "$NODE_DIR/containerd" "$host/var/lib/"
    imgverify airgap --cache "$host/var/cache/imgverify" "$NODE_DIR/helm.tar" >/dev/null
    cat >"$NODE_DIR/bin/kubectl" <<SCRIPT
#!/bin/bash
kubectl=$(command -v kubectl)
SCRIPT
    cat >>"$NODE_DIR/bin/kubectl" <<'SCRIPT'
case " $* " in
*' get nodes '*)
    $kubectl "$@" | jq '.items += [.items[0] | .metadata.name = ("damaged", "sound")]'
    ;;
*' create --filename=- '*)
    jq 'if .spec.nodeName == "lab" then . else
        .spec.volumes[0].hostPath.path = "\(env.NODE_DIR)/hosts/\(.spec.nodeName)" | .spec.nodeName = "lab" end' |
        $kubectl "$@"
    ;;
*) exec $kubectl "$@" ;;
esac
SCRIPT
    chmod +x "$NODE_DIR/bin/kubectl"
}
