package launch

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/verbena-rdma/verbena/internal/assemble"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/settings"
)

// sysfsTree returns a directory that stands in for /sys/class. It has no PCI
// identity, which would make UCX try to drive the hardware's queues.
func sysfsTree(s settings.Settings) (string, error) {
	device, err := assemble.Open(settings.Settings{Link: s.Link, Addrs: s.Addrs})
	if err != nil {
		return "", err
	}
	defer device.Close()
	gids, err := device.GIDs(1)
	if err != nil {
		return "", err
	}
	files := sysfsFiles(device.Attrs(), gids)
	name := fmt.Sprintf("sysfs-%.8x", sha256.Sum256(fmt.Append(nil, files)))
	return cached(name, slices.Collect(maps.Keys(files)), func(dir string) error {
		for name, content := range files {
			path := filepath.Join(dir, name)
			if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
				return err
			}
			if err := os.WriteFile(path, []byte(content+"\n"), 0o644); err != nil {
				return err
			}
		}
		return nil
	})
}

func sysfsFiles(attrs driver.DeviceAttrs, gids []driver.GIDEntry) map[string]string {
	device := "infiniband/" + attrs.Name + "/"
	port := device + "ports/1/"
	files := map[string]string{
		"infiniband_verbs/abi_version":   "6",
		"infiniband_verbs/uverbs0/ibdev": attrs.Name,

		device + "node_type": "1: CA", device + "node_desc": attrs.Name, device + "board_id": "verbena",
		device + "fw_ver": attrs.Firmware, device + "device/numa_node": "-1",

		port + "state": "4: ACTIVE", port + "phys_state": "5: LinkUp", port + "link_layer": "Ethernet",
		port + "rate": "100 Gb/sec (4X EDR)", port + "pkeys/0": "0xffff",
	}
	for i, g := range gids {
		var groups []string
		for pair := range slices.Chunk(g.GID[:], 2) {
			groups = append(groups, fmt.Sprintf("%x", pair))
		}
		files[fmt.Sprint(port, "gids/", g.Index)] = strings.Join(groups, ":")
		files[fmt.Sprint(port, "gid_attrs/types/", g.Index)] = "RoCE v2"
		files[fmt.Sprint(port, "gid_attrs/ndevs/", g.Index)] = g.Interface
		if i == 0 {
			files[device+"device/net/"+g.Interface+"/dev_port"] = "0"
		}
	}
	return files
}
