# With no cache there are no looks, and the next scan is hours away. Events must not expire meanwhile.
# shellcheck shell=bash

main() { on_node all; }

events() { kubectl get events --field-selector source=imgverify -o json | jq -e "[.items[].involvedObject.name] == $1"; }

all() {
    import_own_image
    import_pod_image
    start_pod cart
    start_pod typo '[entyr]'
    await "one pod runs" running cart
    await "the other has a container" container_of typo
    install_chart --set events=true,cache=
    await "only that one gets an Event" events '["typo"]'
    # The API server does this after an hour.
    kubectl delete events --field-selector source=imgverify >/dev/null
    WITHIN=420 await "it comes back with no scan" events '["typo"]'
    check "there was one report" test "$(kubectl logs -n imgverify daemonset/imgverify | grep -vc '"recap":true')" == 1
}
