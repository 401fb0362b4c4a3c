package verbena

import (
	"github.com/verbena-rdma/verbena/internal/assemble"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/settings"
)

func openSoftware(s settings.Settings) (driver.Device, error) {
	d, err := assemble.Open(s)
	if err != nil {
		return nil, err
	}
	return d, nil
}
