//go:build linux && interop

package interop

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	v "github.com/verbena-rdma/verbena"
)

// verbena starts a command line that runs the executable on this side's device.
func verbena() string { return filepath.Join(tools, "verbena") + " --device " + device() }

// shell returns what a script prints. It must succeed.
func (p *peer) shell(script string) string {
	p.Helper()
	out, err := exec.CommandContext(p.ctx, "bash", "-ec", script).CombinedOutput()
	if err != nil {
		p.Fatalf("%s: %v\n%s", script, err, out)
	}
	return string(out)
}

func (p *peer) says(out string, words ...string) {
	p.Helper()
	for _, w := range words {
		if !strings.Contains(out, w) {
			p.Fatalf("want %q in:\n%s", w, out)
		}
	}
}

// commands runs client on the leader once the other side's server has printed ready.
// Each returns what it printed.
func (p *peer) commands(client, server, ready string) string {
	p.Helper()
	if p.leads {
		p.sync()
		return p.shell(client)
	}
	cmd := exec.CommandContext(p.ctx, "bash", "-ec", "exec 2>&1; exec "+server)
	pipe, err := cmd.StdoutPipe()
	p.ok(errors.Join(err, cmd.Start()))
	var out strings.Builder
	for lines := bufio.NewScanner(pipe); lines.Scan(); {
		if fmt.Fprintln(&out, lines.Text()); ready != "" && strings.Contains(lines.Text(), ready) {
			ready = ""
			time.Sleep(200 * time.Millisecond) // rping speaks just before it listens
			p.sync()
		}
	}
	if err := cmd.Wait(); err != nil {
		p.Fatalf("%s: %v\n%s", server, err, &out)
	}
	return out.String()
}

// at returns where the server listens.
func (p *peer) at() netip.AddrPort {
	if p.leads {
		return netip.AddrPortFrom(p.theirs, 7174)
	}
	return netip.AddrPortFrom(p.mine, 7174)
}

// own runs one of verbena's commands on both sides.
func (p *peer) own(command, clientArgs, args string) string {
	p.Helper()
	return p.commands(fmt.Sprintf("%s %s %s '%v' %s", verbena(), command, clientArgs, p.at(), args),
		fmt.Sprintf("%s %s --listen '%v' %s", verbena(), command, p.at(), args), "listening at")
}

func TestPingAndRping(t *testing.T) {
	bothWays(t, true, func(p *peer) {
		if !guest {
			p.says(p.own("ping", "-c 5", ""), "5 pings", v.Software)
			return
		}
		rping := fmt.Sprint("stdbuf -oL rping -v -a ", p.at().Addr())
		out := p.commands(rping+" -c -C 5 -V", rping+" -s -d", "rdma_listen")
		p.says(out, "ping data: rdma-ping-0", "ping data: rdma-ping-4")
	})
}

func TestPing(t *testing.T) {
	bothWays(t, false, func(p *peer) { p.says(p.own("ping", "-c 5 --size 5000", ""), "5 pings", device()) })
}

func TestCat(t *testing.T) {
	bothWays(t, false, func(p *peer) {
		in, out := filepath.Join(p.TempDir(), "in"), filepath.Join(p.TempDir(), "out")
		size := map[bool]int{true: 4<<20 + 1, false: 300_001}
		p.ok(os.WriteFile(in, pattern(1, size[p.leads]), 0o600))
		p.own("cat", "", fmt.Sprintf("<%s >%s", in, out))
		got, err := os.ReadFile(out)
		p.ok(err)
		p.same("the output", got, pattern(1, size[!p.leads]))
	})
}

func TestBench(t *testing.T) {
	bothWays(t, false, func(p *peer) {
		out := p.own("bench", "--json --seconds 0.2", "")
		if !p.leads {
			return
		}
		ops := map[string]bool{}
		for line := range strings.Lines(out) {
			var row struct {
				Op        string
				Verified  bool
				OpsPerSec float64 `json:"ops_per_sec"`
			}
			if err := json.Unmarshal([]byte(line), &row); err != nil || !row.Verified || row.OpsPerSec <= 0 {
				p.Errorf("got %s", line)
			}
			ops[row.Op] = true
		}
		if !ops["write"] || !ops["read"] || !ops["send"] || !ops["atomic"] {
			p.Errorf("an operation is missing from:\n%s", out)
		}
	})
}
