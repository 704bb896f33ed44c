"""`weft doctor` names other software's netfilter rules that pods' traffic skips."""

import pytest

from weftlab import plan

pytestmark = pytest.mark.lab(
    control="files",
    nodes=1,
    dual_stack=True,
    settings={"viaHost": "198.51.100.0/24,2001:db8:51::/64"},
)


def nft(lab, rules):
    lab.defer(lambda: lab.run("node1", "nft", "flush ruleset"))
    lab.run("node1", "nft", "-f", "-", input=rules)


def netfilter_findings(lab, result="failed"):
    checks = lab.weft("node1", "doctor")["checks"]
    return [c["message"] for c in checks if (c["name"], c["result"]) == ("netfilter", result)]


@pytest.mark.parametrize("backend", ["legacy", "nft"])
def test_doctor_names_the_iptables_rules_that_pods_skip(lab, backend, family):
    tool = f"{'iptables' if family == 4 else 'ip6tables'}-{backend}"
    skipped = {4: "192.0.2.0/25", 6: "2001:db8:2::/48"}[family]
    link_local = {4: "169.254.20.10", 6: "fe80::1"}[family]
    added = {4: "198.51.100.7", 6: "2001:db8:51::7"}[family]
    dnat = f"-j DNAT --to-destination {lab.address('node1', family)}"
    rules = f"""*nat
:AGENT -
:HOSTPORTS -
:KUBE-SERVICES -
:UNUSED -
-A PREROUTING -j KUBE-SERVICES
-A PREROUTING -m addrtype --dst-type LOCAL -j HOSTPORTS
-A PREROUTING -d {link_local} {dnat}
-A PREROUTING -d {added} {dnat}
-A PREROUTING -d {lab.address("node1", family)} {dnat}
-A PREROUTING -d {skipped} -j AGENT
-A AGENT -i eth0 {dnat}
-A AGENT -s {plan.INTERNET[family == 6]} {dnat}
-A AGENT -i weft+ {dnat}
-A HOSTPORTS {dnat}
-A KUBE-SERVICES -d {skipped} {dnat}
-A UNUSED {dnat}
COMMIT
*filter
-A FORWARD -d {plan.WIRESERVER if family == 4 else "fe80::2"} -j DROP
-A FORWARD -d {skipped} -j DROP
COMMIT
"""
    empty = "*nat\nCOMMIT\n*filter\nCOMMIT\n"
    lab.defer(lambda: lab.run("node1", f"{tool}-restore", input=empty))
    lab.run("node1", f"{tool}-restore", input=rules)
    start = f"pods' traffic skips {tool} table"
    assert sorted(netfilter_findings(lab)) == [
        f"{start} filter, chain FORWARD, rule 2, which drops traffic to {skipped}",
        f"{start} nat, chain AGENT, rule 3, which redirects traffic to {skipped}",
    ]


def test_doctor_names_the_nftables_rules_that_pods_skip(lab):
    assert netfilter_findings(lab, "ok")
    nft(
        lab,
        """table ip kube-proxy { chain services {
            type nat hook prerouting priority dstnat
            ip daddr 192.0.2.1 tcp dport 80 redirect
        }; }
        table inet agent {
            chain dns { udp dport 53 redirect to :5353; }
            chain catch {
                type nat hook prerouting priority dstnat
                ip daddr 169.254.0.0/16 tcp dport 80 redirect
                fib daddr type local tcp dport 80 redirect
                iif eth0 tcp dport 80 redirect
                ip6 daddr 2001:db8:2::/47 tcp dport 80 dnat ip6 to fd00::1
                ip daddr { 169.254.1.2, 192.0.2.9 } tcp dport 80 redirect
                jump dns
            }
        }
        """,
    )
    start = "pods' traffic skips nftables table inet agent, chain"
    assert netfilter_findings(lab) == [
        f"{start} catch, rule 4, which redirects traffic to 2001:db8:2::/47",
        f"{start} dns, rule 1, which redirects traffic to any address",
    ]
    assert "rule 5 redirects a set" in netfilter_findings(lab, "skipped")[0]
