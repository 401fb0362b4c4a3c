package verbena

import (
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/settings"
)

func openSoftware(settings.Settings) (driver.Device, error) {
	return nil, &UnsupportedError{Device: Software, Feature: "this build"}
}
